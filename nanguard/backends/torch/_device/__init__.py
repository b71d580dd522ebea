"""What keeps a step cheap on a GPU: few reads, few launches, and one host sync or none."""
