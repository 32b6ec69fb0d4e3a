"""Photos, their boxes, detectors and downloads."""
