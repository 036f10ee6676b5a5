"""The planner, the strategies and the kernel."""
