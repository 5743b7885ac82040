"""The ways to turn bounds at every instant into a finite cone program."""
