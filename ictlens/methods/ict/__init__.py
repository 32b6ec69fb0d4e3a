"""ICT: fitting, tuning, storing and transferring its shifts."""
