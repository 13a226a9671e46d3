"""Other people's weight formats. Each module reads a card and a layout from one, and may write one."""
