"""Reading and writing files that may be remote, shared between hosts, or briefly unavailable."""
