"""What a container gets on disk: its quota, the library, the driver and device nodes."""
