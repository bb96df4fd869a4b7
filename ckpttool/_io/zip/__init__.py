"""ZIP archives, with their CRCs."""
