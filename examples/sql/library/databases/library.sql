CREATE TABLE author (id INTEGER, name TEXT, country TEXT, born INTEGER);
CREATE TABLE book (id INTEGER, title TEXT, author_id INTEGER, year INTEGER, pages INTEGER);
CREATE TABLE loan (book_id INTEGER, branch TEXT, days INTEGER);
INSERT INTO author VALUES (1, 'Jane Austen', 'England', 1775), (2, 'Jules Verne', 'France', 1828),
  (3, 'Mary Shelley', 'England', 1797), (4, 'Mark Twain', 'USA', 1835), (5, 'Victor Hugo', 'France', 1802),
  (6, 'Charles Dickens', 'England', 1812);
INSERT INTO book VALUES (1, 'Emma', 1, 1815, 474), (2, 'Persuasion', 1, 1817, 249), (3, 'Frankenstein', 3, 1818, 280),
  (4, 'The Mysterious Island', 2, 1875, 723), (5, 'Tom Sawyer', 4, 1876, 244), (6, 'Mansfield Park', 1, 1814, 488),
  (7, 'Five Weeks in a Balloon', 2, 1863, 340), (8, 'Ninety-Three', 5, 1874, 392);
INSERT INTO loan VALUES (1, 'north', 14), (3, 'north', 7), (3, 'south', 21), (3, 'east', 5), (4, 'south', 30),
  (5, 'north', 10), (1, 'north', 3), (7, 'south', 12);
