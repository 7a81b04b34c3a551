"""The daemon: its listeners and routes, and the replica behind them."""
