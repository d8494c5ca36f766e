"""What is done before a run and after it: planning, reporting, scoring, generating and exporting."""
