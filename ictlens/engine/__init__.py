"""The two ways to run many prompts: on a shared prefix, or as plain hooked runs; and decoding on either."""
