"""`vcuda replay`: what a share would do to a program, from a record of its launches."""
