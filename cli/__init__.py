"""The command line: one file a command, and no logic that a user of the library would want."""
