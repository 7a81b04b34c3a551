"""What Python shares with libvcuda.so. No other package reads native/include/formats.h."""
