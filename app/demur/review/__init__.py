"""The review desk: cases, verdicts, monitoring and keys, all kept in one database."""
