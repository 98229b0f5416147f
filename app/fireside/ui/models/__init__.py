"""The model picker, and the sidebar's download card."""
