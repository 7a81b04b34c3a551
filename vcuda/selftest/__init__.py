"""`vcuda selftest`: whether the limits hold on this card, judged from outside the library."""
