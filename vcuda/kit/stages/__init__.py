"""The steps of each stage. They run in the kit, and reach the card through other processes."""
