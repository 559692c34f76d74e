"""Recording every layer call, and changing what passes through one."""
