"""What a run will take, from its data, its model's shapes and a short timing of this machine."""
