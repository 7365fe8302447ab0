from surekern.cli import app

app(prog_name="surekern")
