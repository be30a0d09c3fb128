"""A reader for each format. A format's quirks end here."""
