"""What an operator does to stored work. Each operation returns data and prints nothing."""
