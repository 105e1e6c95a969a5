INSERT INTO items (client, n) VALUES (-1, 0);
