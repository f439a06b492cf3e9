"""The ways to train on private text, side by side, and which of them to take."""
