"""The untrusted side of ICT's pairs: noise, and the boxes that it is put on."""
