"""Every use of Gluon's private names. MXNet is retired, so they will not move."""
