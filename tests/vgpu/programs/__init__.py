"""What the tests run under the launcher."""
