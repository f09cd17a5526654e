-- A bicycle workshop: what it builds, from which parts, and who supplies them.
CREATE TABLE supplier (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE part (
    id int PRIMARY KEY,
    name text NOT NULL,
    supplier_id int NOT NULL REFERENCES supplier,
    cost numeric(8, 2) NOT NULL CHECK (cost > 0),
    in_stock int NOT NULL
);
CREATE TABLE bike (id int PRIMARY KEY, name text NOT NULL);
CREATE TABLE uses (bike_id int REFERENCES bike, part_id int REFERENCES part, PRIMARY KEY (bike_id, part_id));

INSERT INTO supplier VALUES (1, 'Norte'), (2, 'Sur'), (3, 'Levante');
INSERT INTO part VALUES
    (1, 'steel frame', 2, 180, 12),
    (2, 'cargo frame', 3, 420, 3),
    (3, 'wheel set', 2, 110, 20),
    (4, 'disc brakes', 1, 60, 14),
    (5, 'hub gears', 1, 150, 9),
    (6, 'rim brakes', 3, 25, 30);
INSERT INTO bike VALUES (1, 'Commuter'), (2, 'Cargo'), (3, 'Single speed');
INSERT INTO uses VALUES (1, 1), (1, 3), (1, 4), (1, 5), (2, 2), (2, 3), (2, 4), (3, 1), (3, 3), (3, 6);
