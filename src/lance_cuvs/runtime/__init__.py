"""What every other folder uses: errors, reports, settings, threads and devices."""
