from benchmarks.public.cli import app

if __name__ == "__main__":
    app(prog_name="python -m benchmarks.public")
