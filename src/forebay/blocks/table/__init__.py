"""The source whose files hold many samples each."""
