"""Will it fit? Each account is carried on to the job's planned end."""
