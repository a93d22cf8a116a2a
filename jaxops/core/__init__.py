"""What all operators share. Each rule is written once, against a `Pass` of a `Function`."""
