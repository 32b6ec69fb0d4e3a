"""`ict-plus`: read from a few heads whether an object is there, and write that into the answer."""
