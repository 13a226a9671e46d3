from vitrail.jobs.commands.main import main

main()
