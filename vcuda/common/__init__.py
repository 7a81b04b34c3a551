"""What any part may use: errors, sizes, flags, loops, and where the built libraries are."""
