"""What is measured. To add a workload, add it to one of these modules' lists."""
