"""One small file per subcommand: parse, call, print. Heavy imports wait inside the commands."""
