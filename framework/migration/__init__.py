"""Reading what earlier releases stored, as today's formats. No other package knows that there were any."""
