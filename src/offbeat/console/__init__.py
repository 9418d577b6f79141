"""What a run exchanges with the terminal: progress, text that is safe to print, and Ctrl-C."""
