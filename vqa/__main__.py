from vqa.cli import main

raise SystemExit(main())
