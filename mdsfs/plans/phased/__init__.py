"""Plans of version 3, whose mixture changes from phase to phase. docs/orders.md specifies them."""
