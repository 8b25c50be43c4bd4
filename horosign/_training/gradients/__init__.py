"""The schedules under which the ranks exchange gradients or their signs, in every step."""
