"""What atoll reports about a run: its metrics, its verdict, the findings that explain the verdict, and the gate."""
