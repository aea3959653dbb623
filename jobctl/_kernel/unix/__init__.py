"""What Unix-like systems share: starting a command, descriptors, /proc and the watchdog."""
