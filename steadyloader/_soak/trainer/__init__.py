"""What runs in the process under test."""
