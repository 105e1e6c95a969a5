"""The command lines of the client programs in clients/, as `install` left them."""

import os
import sys
from pathlib import Path

SOURCES = Path(__file__).parent.parent / "clients"
_INSTALLED = Path(os.environ["INTEGRATION_DIR"])
_JARS = [f"/usr/share/java/{name}.jar" for name in ("postgresql", "HikariCP", "slf4j-api", "slf4j-nop")]

DJANGO = [sys.executable, SOURCES / "django/manage.py"]
JAVA = ["java", "-cp", ":".join([str(_INSTALLED / "java"), *_JARS])]
NODE = ["env", f"NODE_PATH={_INSTALLED / 'node'}", "node", SOURCES / "node_postgres.js"]
SQLX = [_INSTALLED / "sqlx/debug/sqlx-client"]
# By full path, since another PHP or Ruby would not find Debian's drivers.
PDO = ["/usr/bin/php", SOURCES / "pdo.php"]
ACTIVE_RECORD = ["/usr/bin/ruby", SOURCES / "active_record/scenarios.rb"]
