"""Work that no boot waits for: the audit, the archive and notifications."""
