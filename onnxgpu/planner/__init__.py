"""Graph -> Plan: lower, rewrite, fuse, lay out, emit. It imports no driver."""
