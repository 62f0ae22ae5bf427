from opstudy.cli.app import app

app(prog_name="opstudy")
