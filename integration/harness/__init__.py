"""The servers that the tests run against, and ways to drive clients at them."""
