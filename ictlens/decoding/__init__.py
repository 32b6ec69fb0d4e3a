"""Ways of choosing tokens. Each works on the shared prefix, for every family, with or without shifts."""
