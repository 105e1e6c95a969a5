# yaml-language-server: $schema=/usr/share/pgsluice/pgsluice.schema.json
# Every key is in /usr/share/doc/pgsluice/settings.md. Apply changes with: systemctl reload pgsluice

listen: [127.0.0.1:6432, /run/pgsluice]

databases:
  "*": {host: 127.0.0.1, port: 5432}   # users log in with the passwords that they have on this server
